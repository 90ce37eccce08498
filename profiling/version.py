VERSION = "0.2.0"  # as in pyproject.toml, which a wheel does not hold
