#!/busybox sh
# The guest's first process. It makes the host's files its root, under an overlay in memory, runs the
# job, and powers off. A failure here panics the kernel, and the host then shows the console.
set -e
/busybox mkdir -p /bin /host /memory /new
/busybox --install -s /bin
export PATH=/bin

for module in /module-*; do
    insmod "$module"
done

# Every request to the host is slow, so the guest keeps all that it has read.
ninep=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$ninep,ro,cache=loose" host /host
mount -t tmpfs -o size=75% tmpfs /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t debugfs debugfs /new/sys/kernel/debug
mount -t tracefs tracefs /new/sys/kernel/tracing
mount -t securityfs securityfs /new/sys/kernel/security
mount -t bpf bpf /new/sys/fs/bpf
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t tmpfs tmpfs /new/run
mkdir /new/run/job
mount -t 9p -o "$ninep" job /new/run/job
cp /busybox /new/run/busybox
ip link set lo up
hostname vm

cat >/new/run/init <<'END'
set -e
mkdir /run/bin
/run/busybox --install -s /run/bin
PATH=/run/bin
port() {
    until found=$(grep -slx "$1" /sys/class/virtio-ports/*/name); do sleep 0.1; done
    found=${found%/name}
    echo "/dev/${found##*/}"
}
. /run/job/setup
mkdir -p /lib/modules
mount -o bind "$modules" /lib/modules
if [ -n "$share" ]; then
    mount -t 9p -o "$1" share "$share"
fi

# A port opens only once, and programs reopen /dev/stderr, so they get pipes.
mkfifo /run/stdout /run/stderr
cat /run/stdout >"$(port stdout)" &
stdout=$!
cat /run/stderr >"$(port stderr)" &
stderr=$!
status=0
/bin/sh /run/job/command </dev/null >/run/stdout 2>/run/stderr || status=$?

# What the command left running would hold the pipes open.
cd /proc
for pid in [0-9]*; do
    case $pid in
    1 | "$stdout" | "$stderr") ;;
    *) kill -9 "$pid" 2>/dev/null || true ;;
    esac
done
wait $stdout $stderr
echo $status >/run/job/status
poweroff -f
END
exec switch_root /new /run/busybox sh /run/init "$ninep"
