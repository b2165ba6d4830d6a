# Gives a node its own root, and keeps it from the machine's settings. This is PID 1 of new namespaces.
state=/run/cluster
trap 'touch $state/logs/$NODE.failed' EXIT

# /proc is still the machine's, and so tells the number by which `on` finds this node.
read -r pid _ < /proc/self/stat
echo "$pid" > "$state/$NODE.pid"

mkdir /run/$NODE
cd /run/$NODE
mkdir upper work root
mount -t overlay overlay -o "lowerdir=$ROOT,upperdir=upper,workdir=work" root
cd root
mkdir -p dev proc sys run tmp root home/oncall var/lib/containerd var/lib/kubelet var/log opt/kubernetes
mount --bind -o ro "$KUBERNETES" opt/kubernetes
for folder in dev run var/lib/containerd var/lib/kubelet; do
    mount -t tmpfs -o mode=755,size=4g tmpfs $folder
done
# As on a hardened host.
mount -o remount,noexec run
mount -t tmpfs -o noexec tmpfs tmp
mkdir run/cluster run/containerd run/sshd run/service dev/pts dev/shm
mount -t tmpfs -o noexec tmpfs dev/shm
mount -t tmpfs tmpfs run/containerd
mount --bind $state run/cluster
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev/
# The kubelet insists on the kernel's log, which is the machine's.
cp -a /dev/null dev/kmsg
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

mount -t proc proc proc
echo "$NODE" > proc/sys/kernel/hostname
# Only net/ is the node's own. The kubelet insists on these values, so it is shown files that have them.
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=../$(basename "${setting%=*}")
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "proc/sys/${setting%=*}"
done

mount -t sysfs -o ro sysfs sys
if [ -z "$CONTROLLERS" ]; then
    mount -t cgroup2 cgroup2 sys/fs/cgroup
    mkdir sys/fs/cgroup/init
    cat sys/fs/cgroup/cgroup.procs | while read -r pid; do echo "$pid" > sys/fs/cgroup/init/cgroup.procs || :; done
else
    mount -t tmpfs tmpfs sys/fs/cgroup
fi
for controllers in $CONTROLLERS; do
    folder=sys/fs/cgroup/${controllers#name=}
    mkdir "$folder"
    case $controllers in name=*) controllers=none,$controllers ;; esac
    mount -t cgroup -o "$controllers" cgroup "$folder"
done

mkdir machine
pivot_root . machine
cd /
hash -r
umount -l /machine
mount --make-rshared /
exec sh -e $state/init.sh
