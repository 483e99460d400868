from model.families.fields import Fields  # noqa: F401 (until its users import it from there)
