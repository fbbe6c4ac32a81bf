"""Runs FlashInfer's benchmark lists through its calls, for `moesaic bench --testlist`. Private.

reading    a file's lines, and a line's words
flags      a line's flags, and warnings of those that are not followed
routines   each routine's data, call and reference
measuring  the time and the error of one case
table      FlashInfer's CSV
"""

from moesaic.compat.flashinfer._testlist.running import run_testlist

__all__ = ["run_testlist"]
