"""Term accuracy: the share of a source's glossary terms whose translation a system uses."""

from collections.abc import Sequence

from ..errors import InputError
from ..glossary.matching import Glossary
from ..glossary.reading import GlossarySource, read_glossary
from ..io.lines import PathLike
from ..preparing.corpus import read_side
from ..text.language_id import detect_language
from ..text.tokenization_levels import sample_lines


class TermAccuracy:
    """Finds terms as the search does. ``encodings`` are those of ``glossary`` and ``source``."""

    def __init__(
        self,
        glossary: GlossarySource,
        source: PathLike,
        references: Sequence[str],
        languages: tuple[str | None, str | None],
        encodings: tuple[str | None, str],
    ) -> None:
        self._sources = sources = read_side(source, languages, 0, encodings[1])
        if len(sources) != len(references):
            raise InputError(
                f"{source} has {len(sources)} lines but the reference has {len(references)}; the "
                "files must match line for line."
            )
        codes = languages[0] or detect_language(sources), languages[1] or "tgt"
        samples = sample_lines(sources, 500), sample_lines(references, 500)
        entries = read_glossary(glossary, codes, samples, encodings[0] or encodings[1])
        self._glossary = Glossary(entries, codes)
        self.term_count = sum(len(self._glossary.find_terms(line)) for line in sources)
        if not self.term_count:
            raise InputError(f"{source} has no term of the glossary; check both files.")

    def score(self, translations: Sequence[str], lowercase: bool) -> float:
        """Return the percentage of the terms that ``translations`` use."""
        pairs = zip(self._sources, translations)
        used_count = sum(self._glossary.count_terms(*pair, lowercase).used for pair in pairs)
        return 100 * used_count / self.term_count
