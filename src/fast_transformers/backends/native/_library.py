def supported_builds() -> list[str]:
    return []
