"""Where the bytes of an MXFP4 key lie: a page holds its keys' values, and then their exponents."""

import torch

from aiter import _gpu, _mx


def flat(cache, head):
    """The cache as [pages, bytes], and the keys in a page. Only whole pages may lie apart."""
    pages = cache.view(len(cache), -1)
    return pages, pages.shape[1] // (head // 2 + head // _mx.GROUP)


def places(size, head, shuffle):
    """For each of a page's keys, the offsets of its value bytes and of its exponent bytes.

    `shuffle` is the keys in a run, the bytes in a chunk, and the lanes of exponents. A run stores
    its keys' first chunks, then their second ones, and so on. Exponent i belongs to lane i % lanes.
    """
    run, chunk, lanes = shuffle or (1, 1, 1)
    width, groups = head // 2, head // _mx.GROUP
    if size % run or width % chunk or groups % lanes:
        raise ValueError(f"the shuffle {shuffle} does not fit pages of {size} keys")
    values = torch.arange(size * width).view(-1, width // chunk, run, chunk).transpose(1, 2)
    exponents = torch.arange(size * groups).view(-1, lanes, run, groups // lanes).movedim(1, 3)
    return values.reshape(size, width), size * width + exponents.reshape(size, groups)


def read(cache, head, shuffle, table, count):
    """The first `count` keys of the request whose pages are in `table`, as float32."""
    pages, size = flat(cache, head)
    _gpu.require(count <= len(table) * size, "the context is longer than the block table")
    keys = torch.arange(count)
    page = table[keys // size].long()[:, None]
    _gpu.require(((page >= 0) & (page < len(pages))).all(), "a page lies outside the cache")
    return _mx.unpack_fp4(*(pages[page, at[keys % size]] for at in places(size, head, shuffle)))
