import mlx.core as mx
import numpy as np
import pytest
import scipy.fft
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.recipes.samples import tone, write_spoken_digits, write_wav
from workbench.recipes.data.audio import COMMANDS, fit_length, hash_split, read_speech, read_wav
from workbench.recipes.data.mfcc import MFCC

# Speakers of Speech Commands v0.01, and where its published lists put them.
SPEAKERS = {"b87bdb22": "train", "026290a7": "validation", "0c40e715": "test"}


@pytest.mark.parametrize("rate", [8_000, 11_025, 16_000, 44_100, 96_000])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_every_rate_and_depth_gives_the_same_sound(tmp_path, rate, subtype):
    stereo = tone(440, rate, 0.4)[:, None] * [1.5, 0.5]
    soundfile.write(tmp_path / "a.wav", stereo, rate, subtype)
    heard = read_wav(tmp_path / "a.wav", 16_000)
    np.testing.assert_allclose(heard, tone(440, 16_000, 0.4), atol=0.012)


def test_resampling_removes_what_would_alias(tmp_path):
    path = write_wav(tmp_path / "whistle.wav", tone(15_000, 48_000), 48_000)
    assert np.abs(read_wav(path, 16_000)).max() < 0.005


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "Format not recognised"),
        (lambda data: b"<html>Not found</html>", "Format not recognised"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: data[:40] + (3 * 10**9).to_bytes(4, "little") + data[44:], "cut short"),
        (lambda data: data[:24] + (10**9).to_bytes(4, "little") + data[28:], "samples a second"),
        (lambda data: data[:40] + bytes(4), "lasts 0 s"),
    ],
)
def test_a_damaged_recording_is_named_with_its_cause(tmp_path, damage, message):
    path = write_wav(tmp_path / "broken.wav", tone(440, 8000), 8000)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(wb.DataError, match=rf"broken\.wav.*{message}"):
        read_wav(path, 8000)


def test_a_recording_written_to_a_pipe_is_whole(tmp_path):
    path = write_wav(tmp_path / "piped.wav", tone(440, 8000), 8000)
    data = path.read_bytes()
    path.write_bytes(data[:40] + b"\xff" * 4 + data[44:])
    np.testing.assert_allclose(read_wav(path, 8000), tone(440, 8000), atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 43), st.integers(0, 255))
def test_no_header_gives_anything_but_sound_or_a_message(tmp_path_factory, at, byte):
    path = write_wav(tmp_path_factory.getbasetemp() / "header.wav", tone(440, 8000, 0.05), 8000)
    data = path.read_bytes()
    path.write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
    try:
        assert np.isfinite(read_wav(path, 8000)).all()
    except wb.DataError as error:
        assert "header.wav" in str(error)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 3000), st.integers(0, 3000))
def test_the_word_survives_in_a_clip_of_any_length(before, after):
    word = tone(100, 1000, 0.5)
    clip = fit_length(np.pad(word, (before, after)), 1000)
    assert len(clip) == 1000
    assert np.square(clip).sum() >= 0.99 * np.square(word).sum()


def test_the_hash_split_matches_the_published_lists():
    for speaker, split in SPEAKERS.items():
        assert {hash_split(f"{speaker}_nohash_{take}.wav") for take in range(5)} == {split}


def write_words(folder, words, speakers=SPEAKERS):
    for number, word in enumerate(words):
        for speaker in speakers:
            samples = tone(200 + 100 * number, 16_000, 0.2)
            write_wav(folder / word / f"{speaker}_nohash_0.WAV", samples, 16_000)
        (folder / word / ".DS_Store").write_bytes(b"\0")
        (folder / word / "._copy.wav").write_bytes(b"\0")


def test_speech_commands_get_silence_and_unknown(tmp_path):
    write_words(tmp_path, [*COMMANDS, "bed", "bird"])
    write_wav(tmp_path / "_background_noise_" / "hum.wav", tone(50, 16_000, 3), 16_000)
    speech = read_speech(tmp_path)
    assert speech.words == ["silence", "unknown", *COMMANDS]
    assert len(speech.noise) == 48_000
    for clips in (speech.train, speech.validation, speech.test):
        assert sorted(clips.y) == list(range(12))
        pitches = np.abs(np.fft.rfft(clips.x.astype(float))).argmax(axis=1)[clips.y.argsort()]
        assert list(pitches[2:]) == list(range(200, 1200, 100))
        assert pitches[0] == 50 and pitches[1] in (1200, 1300)


def test_your_own_words_are_all_keywords(tmp_path):
    write_words(tmp_path, ["lights", "yes"])
    assert read_speech(tmp_path).words == ["silence", "lights", "yes"]


def test_one_speaker_cannot_be_split(tmp_path):
    write_words(tmp_path, ["a", "b"], speakers=list(SPEAKERS)[:1])
    with pytest.raises(wb.DataError, match=r"test set.*_nohash_"):
        read_speech(tmp_path)


@pytest.mark.parametrize("suffix", ["flac", "aiff", "caf", "ogg", "mp3", "w64"])
def test_a_word_may_be_in_any_format_that_soundfile_reads(tmp_path, suffix):
    write_words(tmp_path, ["a"])
    (tmp_path / "b").mkdir()
    for speaker in SPEAKERS:
        soundfile.write(tmp_path / f"b/{speaker}_nohash_0.{suffix}", tone(700, 16_000), 16_000)
    speech = read_speech(tmp_path)
    (clip,) = speech.train.x[speech.train.y == speech.words.index("b")]
    assert np.abs(np.fft.rfft(clip.astype(float))).argmax() == 700


@pytest.mark.parametrize("suffix", ["aiff", "au", "w64", "rf64", "flac"])
def test_other_formats_are_refused_when_cut_short(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"cut.{suffix}", tone(440, 8000, 2), 8000)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(wb.DataError, match=rf"cut\.{suffix} cannot be read"):
        read_wav(path, 8000)


@pytest.mark.parametrize(
    ("suffix", "subtype"), [("ogg", "VORBIS"), ("ogg", "OPUS"), ("mp3", None), ("caf", None)]
)
def test_a_file_that_would_be_read_in_part_is_refused(tmp_path, suffix, subtype):
    noise = np.random.default_rng(0).normal(0, 0.1, 48_000)
    soundfile.write(path := tmp_path / f"cut.{suffix}", noise, 16_000, subtype)
    data = path.read_bytes()
    if suffix == "mp3":
        data = b"ID3\3\0\0\0\0\1\0" + bytes(128) + data
    path.write_bytes(data + b"TAG" + bytes(125))
    assert len(read_wav(path, 16_000)) == 48_000
    path.write_bytes(data[:-2000])
    with pytest.raises(wb.DataError, match="cut short"):
        read_wav(path, 16_000)


@pytest.mark.parametrize(
    ("file", "cause"),
    [(".DS_Store", "is empty"), ("anna/1.wav", "further in"), ("1.3gpp", "holds only 1.3gpp")],
)
def test_a_word_with_no_recording_in_its_folder_is_named(tmp_path, file, cause):
    write_words(tmp_path, ["a", "b"])
    (path := tmp_path / "stop" / file).parent.mkdir(parents=True)
    path.write_text("?")
    with pytest.raises(wb.DataError, match=f"'stop' has no recording.*{cause}"):
        read_speech(tmp_path)


def test_files_of_one_name_are_copies_only_if_they_sound_alike(tmp_path, capsys):
    write_words(tmp_path, ["a", "b"])
    stem = tmp_path / "a/b87bdb22_nohash_0"
    soundfile.write(stem.with_suffix(".flac"), tone(900, 16_000, 0.2), 16_000)
    soundfile.write(stem.with_suffix(".mp3"), np.pad(tone(200, 44_100, 0.2), 1105), 44_100)
    stem.with_suffix(".ogg").touch()
    speech = read_speech(tmp_path)
    clips = speech.train.x[speech.train.y == speech.words.index("a")]
    assert sorted(np.abs(np.fft.rfft(clips.astype(float))).argmax(axis=1)) == [200, 900]
    said = capsys.readouterr().out
    assert f"format: a/{stem.name}.mp3" in said and f"its name: a/{stem.name}.ogg" in said


def test_every_file_is_counted_or_named(tmp_path, capsys):
    write_words(tmp_path, ["a", "b"])
    soundfile.write(tmp_path / "a/b87bdb22_nohash_0.flac", tone(200, 16_000, 0.2), 16_000)
    for name in ("loose.wav", "a/older/1.wav", "b/b87bdb22_nohash_1.wav"):
        write_wav(tmp_path / name, tone(200, 16_000, 1.5), 16_000)
    for name in ("a/memo.m4a", "a/notes.txt"):
        (tmp_path / name).write_text("?")
    for name in ("a/c", "docs", "runs/1"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("docs/about.md", "runs/1/run.json", "runs/1/lock"):
        (tmp_path / name).touch()
    read_speech(tmp_path)
    said = " ".join(capsys.readouterr().out.split())
    for words in (
        "class train validation test silence 2 1 1 a 1 1 1 b 2 1 1",
        "another format: a/b87bdb22_nohash_0.flac",
        "FLAC): a/memo.m4a",
        "not recordings: a/notes.txt",
        "too deep: a/c",
        f"1 recording in {tmp_path}, 1 recording in {tmp_path}/a/older",
        "loudest second: b/b87bdb22_nohash_1.wav",
    ):
        assert words in said
    assert "DS_Store" not in said


def test_a_word_that_training_would_lack_is_named(tmp_path):
    write_words(tmp_path, ["a"])
    write_words(tmp_path, ["late"], speakers=list(SPEAKERS)[1:])
    with pytest.raises(wb.DataError, match="no training sample of 'late', and"):
        read_speech(tmp_path)
    (tmp_path / "memo").mkdir()
    (tmp_path / "memo/1.m4a").write_text("?")
    with pytest.raises(wb.DataError, match=r"'memo' has no recording.*Convert"):
        read_speech(tmp_path)


def test_spoken_digits_are_split_by_take(tmp_path):
    write_spoken_digits(tmp_path / "recordings", digits=1, takes=12)
    speech = read_speech(tmp_path)
    for clips, takes in zip(
        (speech.test, speech.validation, speech.train),
        (range(5), range(5, 10), range(10, 12)),
        strict=True,
    ):
        pitches = np.abs(np.fft.rfft(clips.x.astype(float))).argmax(axis=1)
        assert sorted(pitches) == [400 + 3 * take for take in takes]


@pytest.mark.parametrize(("rate", "fft_length"), [(8_000, 256), (16_000, 512)])
def test_mfccs_match_transformers_and_scipy(rate, fft_length):
    from transformers import audio_utils

    waves = np.random.default_rng(0).normal(0, 0.05, (2, rate)) + tone(700, rate, 1)
    filters = audio_utils.mel_filter_bank(fft_length // 2 + 1, 40, 20, 4000, rate, mel_scale="htk")
    window = audio_utils.window_function(3 * rate // 100, "hann")
    mfccs = MFCC(rate)(mx.array(waves))
    assert mfccs.shape == (2, 98, 40)
    for wave, ours in zip(waves, np.array(mfccs), strict=True):
        power = audio_utils.spectrogram(
            wave, window, len(window), rate // 100, fft_length, 2, center=False, mel_filters=filters
        )
        expected = scipy.fft.dct(np.log(power.T + 1e-6), norm="ortho")
        np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_a_stray_digit_and_a_misspelt_noise_folder_are_named(tmp_path, capsys):
    write_words(tmp_path, ["a", "background_noise"])
    write_wav(tmp_path / "1_test_2.wav", tone(440, 8000), 8000)
    assert read_speech(tmp_path).words == ["silence", "a", "background_noise"]
    said = capsys.readouterr().out
    assert "folder: 1 recording in" in said and "call its folder _background_noise_" in said
