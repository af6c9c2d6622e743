# call PATH [FILE]: posts to the host, prints its answer, and fails unless that is a yes. An image may have no curl.
call() {
  local size=0 line status=
  if [ -n "${2:-}" ]; then size=$(wc -c <"$2"); fi
  {
    printf 'POST /_keyrun/%s HTTP/1.0\r\nContent-Length: %s\r\n\r\n' "$1" "$size" >&3
    if [ -n "${2:-}" ]; then cat "$2" >&3; fi
    read -r _ status _ <&3
    while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
    cat <&3
  } 3<>"/dev/tcp/${KEYRUN_GATE%:*}/${KEYRUN_GATE#*:}"
  [ "$status" = 200 ]
}
