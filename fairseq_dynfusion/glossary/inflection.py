"""The regular inflections of a term's last word: plurals, and German case endings."""

MIN_STEM_LENGTH = 3  # shorter words yield unrelated ones, as German "Ei" yields "ein"

# For each language, "A>B" replaces the ending A of a base form with B, and "B" appends B.
_RULES = {
    "en": "s s>ses x>xes ch>ches sh>shes y>ies",
    "de": "e en er es em ern n s in>innen",
    "nl": "e en s",
    "fr": "s u>ux al>aux",
    "es": "s l>les r>res n>nes d>des ón>ones z>ces",
    "pt": "s r>res ão>ões l>is m>ns",
}
_ENDINGS = {
    language: [rule.rpartition(">")[::2] for rule in rules.split()]
    for language, rules in _RULES.items()
}


def list_inflected_forms(term: str, language: str) -> list[str]:
    """Return the candidate inflections of ``term``. Not all of them are real words."""
    if not _can_inflect(term):
        return []
    endings = _ENDINGS.get(language, ())
    return [term.removesuffix(base) + ending for base, ending in endings if term.endswith(base)]


def list_base_forms(term: str, language: str) -> list[str]:
    """The inverse of :func:`list_inflected_forms`."""
    endings = _ENDINGS.get(language, ())
    forms = (term.removesuffix(ending) + base for base, ending in endings if term.endswith(ending))
    return list(filter(_can_inflect, forms))


def _can_inflect(term: str) -> bool:
    return len(term) >= MIN_STEM_LENGTH and term[-MIN_STEM_LENGTH:].isalpha()
