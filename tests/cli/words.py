def instead(words, *more):
    """The command's words and more, where a flag among those replaces its earlier value."""
    dropped = {
        at + step
        for at, word in enumerate(words)
        if str(word)[:2] == "--" and word in more
        for step in (0, 1)
    }
    return [*(word for at, word in enumerate(words) if at not in dropped), *more]
