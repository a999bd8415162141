#!/usr/bin/env bash
# Sourced by the scripts beside it, once they have set $repo and $work.

# add_e2e STRIP LIBTEST_ARGUMENTS: makes the end-to-end tests the machine's payload. Takes the
# messages of the cargo that builds them on stdin.
# shellcheck disable=SC2154
add_e2e() {
    local e2e built
    e2e=$(grep -oP '"executable":"\K[^"]*/deps/e2e-[^"]*')
    built=${e2e%/deps/*}
    mkdir -p "$work"/payload/{built,source}
    "$1" -o "$work/payload/built/e2e" "$e2e"
    "$1" -o "$work/payload/built/emberd" "$built/emberd"
    cp -r "$repo"/{agent,daemon,deploy,docs,examples,tests} "$work/payload/source"
    cp "$repo/tests/vm/guest/e2e" "$work/payload/main"
    printf '%s\n' "$repo" "$built" >"$work/payload/paths"
    printf '%s\0' "${@:2}" >"$work/payload/arguments"
}
