"""kvferry inside SGLang: the transfer back end `kvferry`, and a storage class for HiCache."""


def register() -> None:
    """Makes the back end's name known. SGLang calls this in each of its processes."""
    from kvferry.sglang import hooks

    hooks.install()
