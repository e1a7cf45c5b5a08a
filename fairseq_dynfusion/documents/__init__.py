"""The structure of running text: sentences, literals, numbers and subtitles. It needs no model."""
