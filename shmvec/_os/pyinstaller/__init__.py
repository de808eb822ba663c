"""The hooks that PyInstaller finds by an entry point."""


def folders() -> list[str]:
    return list(__path__)
