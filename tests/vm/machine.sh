#!/usr/bin/env bash
# Sourced by the scripts beside it. Makes the virtual machine's disk in $machine unless that is there,
# and a temporary folder in $work, and defines `boot`.
#
# VM_SUITE   the Debian release in the machine: trixie (the default) or bookworm
# VM_ACCEL   QEMU's accelerator (tcg, software emulation, which needs nothing of the host)
# VM_CACHE   where the machine's disk is kept between runs (target/vm)

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
repo=$(cd "$here/../.." && pwd)
target=${CARGO_TARGET_DIR:-$repo/target}
suite=${VM_SUITE:-trixie}
qemu_options=()
PATH=$PATH:/usr/sbin:/sbin

die() {
    echo "error: $*" >&2
    exit 1
}

# bootstrap ARCHIVE VARIANT PACKAGE_LIST [OPTIONS]
bootstrap() {
    local packages
    mapfile -t packages < <(grep -v '^#' "$3")
    mmdebstrap --variant="$2" "${packages[@]/#/--include=}" "${@:4}" \
        --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
        "$suite" "$1"
}

# boot FOLDER DRIVE_OPTIONS [NETWORK]: starts the machine in FOLDER, where guest/payload.service runs
# $work/payload/main. Prints what that prints, and succeeds if it does.
boot() {
    mkfs.ext4 -q -F -L payload -d "$work/payload" "$work/payload.img" 1G >/dev/null
    # One processor: with two, emulation can crash a kernel that is patching its own code.
    timeout --foreground 7200 qemu-system-x86_64 \
        -accel "${VM_ACCEL:-tcg}" -cpu max,la57=off -smp 1 -m 3G -nodefaults -display none -no-reboot \
        -nic "${3:-none}" -pidfile "$work/qemu.pid" "${qemu_options[@]}" \
        -kernel "$1/vmlinuz" -initrd "$1/initrd.img" \
        -append 'root=/dev/vda rw console=ttyS0 panic=-1 mitigations=off systemd.unit=payload.service' \
        -drive "file=$1/disk.img,format=raw,if=virtio,cache=unsafe,$2" \
        -drive "file=$work/payload.img,format=raw,if=virtio,cache=unsafe" \
        -serial "file:$cache/console.log" -serial stdio </dev/null | tee "$work/output"
    grep -q '^payload: success' "$work/output" || die "the machine failed; its console is in $cache/console.log"
}

install_machine() {
    local new=$work/machine
    mkdir "$new" "$work/root"
    bootstrap "$work/root.tar" minbase "$here/guest/packages" \
        --customize-hook="upload '$here/guest/payload.service' /etc/systemd/system/payload.service"
    # shellcheck disable=SC2016 # The inner shell expands its own arguments.
    fakeroot sh -ec 'tar -xf "$1.tar" -C "$1" && mkfs.ext4 -q -d "$1" "$2" 6G' - "$work/root" "$new/disk.img"
    cp "$work"/root/boot/vmlinuz-* "$new/vmlinuz"
    cp "$work"/root/boot/initrd.img-* "$new/initrd.img"
    bootstrap "$new/sandbox.tar" essential "$repo/images/sandbox/debian-packages"
    rm -rf "$cache/$suite"-*
    mv "$new" "$machine"
}

provision_machine() {
    mkdir "$work/payload"
    cp "$machine/sandbox.tar" "$work/payload"
    cp "$here/guest/provision" "$work/payload/main"
    boot "$machine" snapshot=off
    rm -rf "$work/payload" "$machine/sandbox.tar"
}

for tool in qemu-system-x86_64 mmdebstrap fakeroot mkfs.ext4 dpkg-shlibdeps; do
    command -v "$tool" >/dev/null ||
        die "$tool is missing: sudo apt-get install qemu-system-x86 mmdebstrap fakeroot e2fsprogs dpkg-dev"
done

cache=${VM_CACHE:-$target/vm}
mkdir -p "$cache"
work=$(mktemp -d "$cache/work.XXXXXX")
trap 'rm -rf "$work"' EXIT

recipe=$(cat "$here"/guest/{packages,payload.service,provision} "$repo/images/sandbox/debian-packages" | sha256sum)
machine=$cache/$suite-${recipe:0:12}
[[ -d $machine ]] || install_machine
[[ ! -e $machine/sandbox.tar ]] || provision_machine
