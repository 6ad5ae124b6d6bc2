"""Read-only folders that stop root too."""

import ctypes
import os

_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, _CAPABILITY_VERSION = 24, 1, 0x20080522


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)


def obey_file_modes():
    """Gives up root's right to ignore them, for good and for any program that this process runs."""
    if os.geteuid() != 0:
        return
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)
    assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()) == 0
