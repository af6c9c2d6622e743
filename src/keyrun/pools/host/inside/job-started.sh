# GitHub's runner goes on to steps with `if: always()` after a hook has failed. So this ends only if the job may start.
set +e
trap '' HUP INT TERM
never_end() { while :; do sleep 3600; done; }
trap never_end EXIT
. /workspace/_keyrun/call.sh
if said=$(call "started?run=${GITHUB_RUN_ID//[^0-9]/}"); then
  echo "keyrun: $said"
  trap - EXIT
  exit 0
fi
echo "::error::keyrun did not start this job: ${said:-its host did not answer}"
sleep 1  # for that line to be sent
# The runner reports its worker's death as the job's failure. If this is not its child, the host ends the sandbox.
grep -qa Runner.Worker "/proc/$PPID/cmdline" && kill -KILL "$PPID" && kill -KILL $$
