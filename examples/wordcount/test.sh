set -eu
read -r count word < gen/report.txt
echo "most frequent: $word ($count)"
[ "$word" = the ]
