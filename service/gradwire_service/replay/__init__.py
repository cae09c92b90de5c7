"""Does a request again with new numbers, without its handler.

Callers send the same request over and over. Where a handler did nothing but read tensors, run one
native plan on them and reply with its results, those steps are noted under the request's outline:
all of it but the numbers. Every number is still read, computed and written afresh.
"""
