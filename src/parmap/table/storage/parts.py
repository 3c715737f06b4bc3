"""How rows and blocks are shared out among shards."""


def even_part(size: int, count: int, index: int) -> range:
    """Return one of `count` successive parts of near-equal length. The first ones take the remainder."""
    each, extra = divmod(size, count)
    return range(each * index + min(index, extra), each * (index + 1) + min(index + 1, extra))
