# The nvidia-smi of a demo node. $1 lists its GPUs, one "uuid|name|MiB" a line; they are always idle.
case "$2" in --query-gpu=*) ;; *) exit 0 ;; esac
fields=${2#*=}
index=0
printf '%s\n' "$1" | while IFS='|' read -r uuid name memory; do
  row=
  IFS=,
  for field in $fields; do
    case $field in
      index) value=$index ;;
      uuid) value=$uuid ;;
      name) value=$name ;;
      memory.total | memory.free) value=$memory ;;
      memory.used | utilization.gpu) value=0 ;;
      *) value='[N/A]' ;;
    esac
    row="${row:+$row, }$value"
  done
  printf '%s\n' "$row"
  index=$((index + 1))
done
