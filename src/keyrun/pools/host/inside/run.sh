# Runs the runner, and then hands the host its job's test reports and, if the host wants it, what is new on the warm disk.
own=/workspace/_keyrun
. $own/call.sh
cd /workspace || exit
shopt -s nullglob
for shallow in _work/*/*/.git/shallow; do [ -s "$shallow" ] || rm "$shallow"; done
touch $own/began

bash $own/runner.sh
status=$?

reports() {
  local patterns=(-false) pattern
  while IFS= read -r pattern; do patterns+=(-o -path "$pattern"); done <$own/report-patterns
  find _work \( -path '_work/_*' -o -name .git -o -name node_modules \) -prune \
    -o -type f \( "${patterns[@]}" \) -cnewer $own/began -print0 |
    while IFS= read -r -d '' path; do
      # One that is committed is a fixture.
      git -C "${path%/*}" ls-files --error-unmatch -- ":(literal)${path##*/}" >/dev/null || printf '%s\0' "$path"
    done
}

toolchains() {
  local marker
  for marker in _work/_tool/*/*/*.complete; do
    [ -n "$(find "$marker" -cnewer $own/began)" ] || continue
    # What a job has installed into one would be there for every later job, and could let that pass wrongly.
    [ -z "$(find "${marker%.complete}" -name __pycache__ -prune -o ! -type d -cnewer "$marker" -print -quit)" ] || continue
    find "${marker%.complete}" "$marker" -print0
  done
}

git_objects() {
  local git name url commit
  for git in _work/*/*/.git; do
    name=${git#_work/} && name=${name%%/*}
    [[ $git == "_work/$name/$name/.git" && -d $git && ! -e $git/objects/info/alternates ]] || continue
    url=$(git --git-dir "$git" config remote.origin.url) && commit=$(git --git-dir "$git" rev-parse --verify HEAD) || continue
    [[ $url != *@* && ${#commit} == 40 && -z $(find "$git/objects" -name '*.promisor') ]] || continue
    # Its own settings may hold the job's token.
    rm -f "$git/config" && git config --file "$git/config" remote.origin.url "$url" || continue
    git config --file "$git/config" remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*' || continue
    mkdir -p "$git/refs/keyrun" && echo "$commit" | tee "$git/HEAD" >"$git/refs/keyrun/warm" && touch "$git/shallow" || continue
    printf '%s\0' "$git"/{config,HEAD,shallow,refs/keyrun/warm}
    find "$git/objects" -path '*/info' -prune -o -type f ! -name 'multi-pack-index*' ! -name 'tmp_*' -cnewer $own/began -print0
  done
}

send() {
  cat >$own/list
  [ -s $own/list ] && tar --create --no-recursion --null --files-from $own/list --file $own/archive && call "$1" $own/archive
}

{
  wanted=$(call "ended?status=$status")
  [ -z "$wanted" ] || reports | send reports
  [ "$wanted" != disk ] || { toolchains; git_objects; find _work/_cache ! -type d -cnewer $own/began -print0; } | send disk
} >/dev/null 2>&1
exit $status
