"""Find a font that has glyphs for the characters of a plot."""

import contextlib
import logging
import os
import unicodedata

from matplotlib import font_manager, ft2font

from ..errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_FAMILY = "DejaVu Sans"  # bundled with matplotlib
_JAPANESE_FONT_KEYWORDS = ("cjk", "jp", "ipa", "hiragino", "yugoth", "meiryo", "msgothic", "takao")
_REMEDY = (
    "Install one (on Debian or Ubuntu: apt-get install fonts-noto-cjk), or pass a .ttf, .otf or "
    ".ttc file with --font. The HTML report uses the browser's fonts."
)


def find_font_families(text: str, font: str | None = None) -> list[str]:
    """Return the font families for ``text``: ``font`` (a file or family), else the best match."""
    required_characters = _find_missing_characters(font_manager.findfont(DEFAULT_FAMILY), set(text))
    if not font and not required_characters:
        return [DEFAULT_FAMILY]
    # Scan the system, because matplotlib's cache misses fonts installed after its first run.
    installed_paths = sorted(font_manager.findSystemFonts(), key=_get_font_sort_key)
    missing_by_font = {}
    for path in _find_font_files(font, installed_paths) if font else installed_paths:
        with contextlib.suppress(OSError, RuntimeError):  # FreeType cannot read the file
            missing_by_font[path] = _find_missing_characters(path, required_characters)
            if not missing_by_font[path]:
                break
    if font and not missing_by_font:
        raise InputError(f"--font {font} is neither a font file nor an installed family. {_REMEDY}")
    best_path = min(missing_by_font, key=lambda path: len(missing_by_font[path]), default=None)
    missing = required_characters if best_path is None else missing_by_font[best_path]
    _validate_coverage(required_characters, missing, font)
    if best_path is None:
        return [DEFAULT_FAMILY]
    font_manager.fontManager.addfont(best_path)
    family = ft2font.FT2Font(best_path).family_name
    return [family, DEFAULT_FAMILY] if font else [DEFAULT_FAMILY, family]


def _find_font_files(font: str, installed_paths: list[str]) -> list[str]:
    if os.path.isfile(font):
        return [font]
    paths = []
    for path in installed_paths:
        with contextlib.suppress(OSError, RuntimeError):
            if ft2font.FT2Font(path).family_name.lower() == font.lower():
                paths.append(path)
    return paths


def _get_font_sort_key(path: str) -> tuple[bool, bool, bool, str]:
    """Prefer Japanese kanji glyphs, then sans-serif, then regular weight."""
    name = os.path.basename(path).lower()
    is_japanese = any(key in name for key in _JAPANESE_FONT_KEYWORDS)
    return not is_japanese, "serif" in name, "regular" not in name, name


def _find_missing_characters(path: str, characters: set[str]) -> set[str]:
    face = ft2font.FT2Font(path)
    return {character for character in characters if not face.get_char_index(ord(character))}


def _validate_coverage(required_characters: set[str], missing: set[str], font: str | None) -> None:
    """Raise ``InputError`` if most required letters are ``missing``; otherwise log a warning."""

    letters = {char for char in required_characters if unicodedata.category(char) == "Lo"}
    subject = f"--font {font} lacks" if font else "no installed font has"
    if len(missing_letters := sorted(letters & missing)) > max(len(letters) / 2, 2):
        raise InputError(f"{subject} the letters {' '.join(missing_letters[:5])}. {_REMEDY}")
    if missing:
        logger.warning("%s %s: drawn as boxes", subject, " ".join(sorted(missing)[:20]))
