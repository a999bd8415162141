"""Turns a fork of the template into a confined runner."""

from __future__ import annotations

import _socket
import os

from . import native
from .messages import CONTROL, encode

WORKDIR = "/sandbox"
_LISTENER = encode(b"listener")


class Handles:
    """The descriptors that the agent sends for one sandbox, in the order in which it sends them."""

    def __init__(self, descriptors: list[int], has_ruleset: bool) -> None:
        self.all = descriptors
        self.stdio = descriptors[:3]
        self.control = descriptors[3]
        self.ruleset = descriptors[4] if has_ruleset else None
        # The PID namespace comes first. There are none where the container is the sandbox.
        self.namespaces = descriptors[4 + has_ruleset :]


def confine(handles: Handles, syscall_filter: native.SeccompProgram) -> None:
    """The agent checks the result through `/proc` before it sends any code."""
    os.dup2(handles.control, CONTROL, inheritable=False)
    for namespace in handles.namespaces[1:]:
        native.join_namespace(namespace)
    os.chdir(WORKDIR)
    # A signal to its own process group must not reach the template.
    os.setsid()
    native.drop_capabilities()
    if handles.ruleset is not None:
        native.enforce_landlock(handles.ruleset)
    listener = native.enforce_seccomp(syscall_filter)
    if listener is not None:
        _hand_over(listener)


def _hand_over(listener: int) -> None:
    """Whoever holds the listener answers the filter's alarms, so only the agent may."""
    control = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, CONTROL)
    control.setblocking(True)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.to_bytes(4, "little"))
    control.sendmsg([_LISTENER], [rights])
    control.detach()
    os.close(listener)


def keep_only_stdio(handles: Handles, inherited: list[int]) -> None:
    """Connects the sandbox's pipes, and closes whatever else is open but the control socket."""
    for number, descriptor in enumerate(handles.stdio):
        os.dup2(descriptor, number)
    for descriptor in handles.all + inherited:
        os.close(descriptor)
