#!/bin/bash
# Usage: node.sh NAME NODE_IPS STATE_DIRECTORY SHARED_DIRECTORY LOG_DIRECTORY
# The init process of a node. It starts in new mount, PID, UTS, IPC and cgroup namespaces, and in the node's network namespace.
set -euo pipefail
name=$1 node_ips=$2 state=$3 shared=$4 logs=$5
[ $$ = 1 ] || { echo "node.sh must be PID 1 of a new PID namespace" >&2; exit 1; }
hostname "$name"

# kubelet and hostPath volumes write below /, so the root is an overlay that ends with the node.
mkdir -p "$state"/{overlay,containerd,kubelet}
mount -t tmpfs tmpfs "$state/overlay"
mkdir "$state"/overlay/{upper,work,root}
root=$state/overlay/root
mount -t overlay overlay -o "lowerdir=/,upperdir=$state/overlay/upper,workdir=$state/overlay/work" "$root"
bind_directory() { mkdir -p "$root$2"; mount --bind "$1" "$root$2"; }
bind_directory "$shared" /shared
bind_directory "$state/config" /etc/node
bind_directory "$state/containerd" /var/lib/containerd
bind_directory "$state/kubelet" /var/lib/kubelet
bind_directory "$logs" /var/log
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/run"
mount -t proc proc "$root/proc"
mount -t sysfs sysfs "$root/sys"
mount -t cgroup2 cgroup2 "$root/sys/fs/cgroup"
mount -t bpf bpf "$root/sys/fs/bpf"
for program in kubelet containerd containerd-shim-runc-v2 ctr runc; do
  rm -f "$root/usr/local/bin/$program"
  touch "$root/usr/local/bin/$program"
  mount --bind -o ro "$(command -v $program)" "$root/usr/local/bin/$program"
done
cd "$root"
pivot_root . .
umount --lazy .
cd /
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
mount --make-rshared /

# kubelet would write these sysctls, which belong to the whole machine. It finds the expected values in read-only files instead.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" >"$file"
  mount --bind -o ro "$file" "/proc/sys/${setting%=*}"
done

# Keep the node's own processes out of its root cgroup, as systemd does.
mkdir -p /sys/fs/cgroup/system
echo $$ >/sys/fs/cgroup/system/cgroup.procs

containerd --config=/etc/node/containerd.toml &>>/var/log/containerd.log &
until [ -S /run/containerd/containerd.sock ]; do kill -0 $!; sleep 0.2; done
if [ ! -e /var/lib/containerd/imported ]; then
  for archive in /shared/images/*.tar; do ctr -n k8s.io images import "$archive"; done
  touch /var/lib/containerd/imported
fi
kubelet --config=/etc/node/kubelet.yaml --kubeconfig=/etc/node/kubeconfig --housekeeping-interval=1m --node-ip="$node_ips" &>>/var/log/kubelet.log &
wait -n
