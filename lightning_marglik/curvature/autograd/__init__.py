"""Everything that knows autograd's own names: of its operations, and of what they save.

``operations.OPERATIONS`` is the one table of them. A weight whose operation is missing from it
takes a slower way to the same gradients, and K-FAC names it in its result.
"""
