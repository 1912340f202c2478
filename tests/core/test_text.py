from hypothesis import given
from hypothesis import strategies as st

from fanfold.core.text import Capture, inert


@given(st.lists(st.binary(max_size=30)), st.integers(2, 40))
def test_a_capture_holds_the_start_and_the_end(chunks, limit):
    capture, whole = Capture(limit), bytes(byte % 128 for byte in b"".join(chunks)).decode()
    for chunk in chunks:
        capture.write(bytes(byte % 128 for byte in chunk))
    if len(whole) <= limit:
        assert capture.text() == whole
    else:
        assert capture.text().startswith(whole[: limit // 2]) and capture.text().endswith(
            whole[-(limit // 2) :]
        )
        assert f"{len(whole) - limit} bytes cut" in capture.text()


@given(st.text(st.sampled_from("\x1b[]0;m\x07\x9b\r\x08a\n")))
def test_inert_text_holds_no_control_character(text):
    assert set(inert(text)) <= set("[]0;ma\n")
