#!/bin/sh
# A simulated nvidia-smi. Its state is in files beside it:
#   gpus     one GPU a line, as field=value pairs separated by "|"; a GPU with dead=1 fails as a lost one does
#   apps     the rows of the process query
#   unknown  fields that this driver does not know
#   before   shell code that runs first
here=${0%/*}
[ -f "$here/before" ] && . "$here/before"
only= query=
while [ $# -gt 0 ]; do
  case $1 in
    -i) only=$2 && shift ;;
    --query-gpu=*) query=${1#*=} ;;
    --query-compute-apps=*) exec cat "$here/apps" ;;
  esac
  shift
done
exec awk -F'|' -v query="$query" -v only="$only" -v unknown="$here/unknown" '
  BEGIN {
    count = split(query, fields, ",")
    while ((getline name < unknown) > 0) for (i = 1; i <= count; i++) if (fields[i] == name) {
      print "Field \"" name "\" is not a valid field to query."; status = 2; exit
    }
  }
  only == "" || only == NR - 1 {
    split("", value); value["index"] = NR - 1
    for (i = 1; i <= NF; i++) { at = index($i, "="); value[substr($i, 1, at - 1)] = substr($i, at + 1) }
    if (value["dead"]) { print "Unable to determine the device handle for GPU 0000:04:00.0: Unknown Error"; status = 255; exit }
    for (i = 1; i <= count; i++) rows = rows (fields[i] in value ? value[fields[i]] : "[N/A]") (i < count ? ", " : "\n")
  }
  END {
    if (status) exit status
    if (rows == "") { print "No devices were found"; exit 6 }
    printf "%s", rows
  }' "$here/gpus"
