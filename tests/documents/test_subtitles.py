"""SRT and WebVTT files, with upper-casing in place of a model."""

import re

import pytest

from fairseq_dynfusion import InputError
from fairseq_dynfusion.documents.subtitles import detect_subtitle_format, translate_subtitles

SRT = """\
3
00:00:01,000 --> 00:00:02,500 X1:10 X2:20
{\\an8}<i>the train that we took
from the old station</i>

4
00:00:02,600 --> 00:00:04,000
<i>was late.</i>

5
00:00:09,000 --> 00:00:10,000
- was it <font color="red">very late</font>?
- yes.

"""
VTT = """\
WEBVTT - a title

STYLE
::cue {color: red}

NOTE a comment

intro
00:00:01.000 --> 00:00:02.000 line:0 align:start
<v Ann Lee>it rained.
<v Bob>i know.
"""


def translate_file(content, translate=None):
    """Return the translated file, and the lines that were sent for translation."""
    received = []

    def translate_lines(lines):
        received.extend(lines)
        return [translate(x) if translate else to_upper_case(x) for x in lines]

    file_format = detect_subtitle_format(content.splitlines())
    return translate_subtitles(content, file_format, translate_lines), received


def to_upper_case(line):
    return re.sub(r"<.*?>|(\w)", lambda match: match[1].upper() if match[1] else match[0], line)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_srt_keeps_numbers_timings_and_tags(newline):
    output, received = translate_file(SRT.replace("\n", newline))
    sentence = "the train that we took from the old station was late."
    assert received == [sentence, 'was it <font color="red">very late</font>?', "yes."]
    assert output.lower() == SRT.lower()
    assert "\n<i>WAS LATE.</i>\n" in output and "\n- YES.\n" in output


def test_vtt_keeps_everything_but_the_text():
    expected = VTT.replace("it rained", "IT RAINED").replace("i know", "I KNOW")
    assert translate_file(VTT)[0].strip() == expected.strip()


def test_short_translation_leaves_no_cue_empty():
    output, _ = translate_file(SRT, lambda line: line.split()[0])
    assert re.findall("<i>(.*)</i>", output) == ["the", "was"]


def test_cues_without_punctuation_are_translated_separately():
    cues = [f"{i}\n00:00:0{i},000 --> 00:00:0{i + 1},000\n雨が\n降った\n\n" for i in range(1, 4)]
    assert translate_file("".join(cues))[1] == ["雨が降った"] * 3


@pytest.mark.parametrize("content", [SRT.replace("09,000", "x9,000"), VTT.replace("01.000", "x")])
def test_invalid_timing_is_reported(content):
    with pytest.raises(InputError, match="not valid .*00:00:x"):
        translate_file(content)
