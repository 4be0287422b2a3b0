"""The words that the host and the kernels exchange.

Each call writes an entry in a ring in pinned memory: its ticket, and the addresses of its arguments and results. The
graph's first kernel copies the next entry into a table on the device. As soon as the scalar results are known and the
checks are done, another kernel writes those scalars back to the host and counts the call as answered, so reading a
loss waits for neither the backward pass nor the driver.
"""

WORD = 8

# The device's table: the number of calls begun, and then the entry.
CALLS, TICKET, SCALARS, FIRST_ADDRESS = range(4)

# The record of a failed check, in pinned memory.
FAILED, FAILURE, VALUE, FAILED_TICKET = range(4)
