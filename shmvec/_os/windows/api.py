"""The calls of kernel32 that shmvec makes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes.wintypes import BOOL, DWORD, HANDLE, LONG, LPCWSTR, LPVOID, UINT, WORD
from typing import Any

INFINITE = 0xFFFFFFFF
INVALID_HANDLE = HANDLE(-1).value
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any, checked: bool = True) -> Any:
    function = _kernel32[name]
    function.restype = result
    function.argtypes = arguments
    if checked:
        function.errcheck = _check
    return function


def _check(result: Any, *_: object) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


yield_core = _function("SwitchToThread", BOOL, checked=False)
close_handle = _function("CloseHandle", BOOL, HANDLE, checked=False)
wait = _function("WaitForSingleObject", DWORD, HANDLE, DWORD, checked=False)
create_file = _function(
    "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, checked=False
)
count_groups = _function("GetActiveProcessorGroupCount", WORD, checked=False)
count_processors = _function("GetActiveProcessorCount", DWORD, WORD, checked=False)
create_semaphore = _function("CreateSemaphoreW", HANDLE, LPVOID, LONG, LONG, LPCWSTR)
release_semaphore = _function("ReleaseSemaphore", BOOL, HANDLE, LONG, LPVOID, checked=False)
register_wait = _function(
    "RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, LPVOID, DWORD, DWORD
)
create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
open_job = _function("OpenJobObjectW", HANDLE, DWORD, BOOL, LPCWSTR)
set_job = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
join_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
end_job = _function("TerminateJobObject", BOOL, HANDLE, UINT, checked=False)
set_error_mode = _function("SetErrorMode", UINT, UINT, checked=False)


class Handle:
    """A Windows handle, which is closed when this object is dropped."""

    def __init__(self, value: int) -> None:
        self._as_parameter_ = HANDLE(value)

    def __del__(self, close: Callable[[Any], Any] = close_handle) -> None:
        close(self._as_parameter_)


class JobLimits(ctypes.Structure):
    """The structure that Windows calls JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    KIND, KILL_ON_CLOSE = 9, 0x2000
    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )
