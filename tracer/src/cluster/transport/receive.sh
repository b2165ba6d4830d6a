# Reads podpath from standard input, runs it, and removes it. The arguments are the folders that may hold it.
umask 077
folder=
trap 'cd /; [ -z "$folder" ] || rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT PIPE TERM
for parent; do
    mkdir "$parent/podpath.$$" 2> /dev/null || continue
    folder=$parent/podpath.$$
    cd "$folder" && echo '#!/bin/sh' > trial && chmod +x trial && ./trial 2> /dev/null && break
    rm -rf "$folder"
    folder=
done
[ -n "$folder" ] || { echo "no program can be written and run in any of $*" >&2; exit 1; }
packed=
! command -v gzip > /dev/null || packed=gzip
echo "podpath-ready $(uname -m 2> /dev/null) $packed"
while read -r name size digest && [ "$name" != run ]; do
    if [ -n "$packed" ]; then head -c "$size" | gzip -d; else head -c "$size"; fi > "$name" || exit 1
    chmod +x "$name"
    case $(sha256sum "$name" 2> /dev/null) in
    '' | "$digest "*) echo podpath-ready ;;
    *) echo "$name was corrupted in transfer" >&2; exit 1 ;;
    esac
done
[ "$name" != run ] || $size $digest
