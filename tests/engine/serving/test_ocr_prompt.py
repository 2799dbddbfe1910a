import copy

import pytest

from galley.recipes import Ocr
from galley.server.core.errors import ApiError
from galley.server.engine.serving.prompts.ocr import arrange

DEEPSEEK = Ocr(prompt="Convert.", format="grounding", placeholder="<image>\n", max_images=3)
UNLIMITED = Ocr(prompt="one.", multi_image_prompt="many.", format="det", placeholder="<image>")
TEMPLATED = Ocr(prompt="Convert.", format="doctags")
A, B = ({"type": "image_url", "image_url": {"url": f"data:,{name}"}} for name in "ab")


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize(
    ("ocr", "parts", "prompt"),
    [
        (DEEPSEEK, [A], "<image>\nConvert."),
        (DEEPSEEK, [text(" \n"), A], "<image>\nConvert."),
        (DEEPSEEK, [A, text("<image>\n")], "<image>\nConvert."),
        (DEEPSEEK, [text("Free OCR."), A], "<image>\nFree OCR."),
        (DEEPSEEK, [text(""), A, "Free OCR."], "<image>\nFree OCR."),
        (DEEPSEEK, [text("<image>\nFree OCR."), A], "<image>\nFree OCR."),
        (DEEPSEEK, [text("x"), A, text("y"), B], "<image>\n<image>\nx\ny"),
        (DEEPSEEK, [A, B, text("<image> or <image>?")], "<image> or <image>?"),
        (UNLIMITED, [A], "<image>one."),
        (UNLIMITED, [A, B], "<image><image>many."),
        (UNLIMITED, [A, B, text("<image>Read.")], "<image><image>Read."),
        (TEMPLATED, [A], "Convert."),
        (TEMPLATED, [text("Find the table."), A], "Find the table."),
    ],
)
def test_images_come_first_and_a_bare_one_gets_the_task(ocr, parts, prompt):
    messages = [user(*parts)]
    before = copy.deepcopy(messages)
    arranged = arrange(messages, ocr)
    assert arranged == [user(*(part for part in parts if part in (A, B)), text(prompt))]
    assert messages == before
    assert arrange(arranged, ocr) == arranged


def test_a_model_may_take_its_task_first_or_take_none():
    first = Ocr(prompt="Read.", format="markdown", prompt_first=True)
    assert arrange([user(A)], first) == [user(text("Read."), A)]
    assert arrange([user(A, text("x"))], first) == [user(text("x"), A)]
    assert arrange([user(A, text(" "))], Ocr(prompt="", format="markdown")) == [user(A)]


@pytest.mark.parametrize(
    "image",
    [{"type": "input_image", "image_url": "data:,"}, {"image_url": "data:,"}, A | {"uuid": None}],
)
def test_every_spelling_of_an_image_counts(image):
    given = [user({"type": "input_text", "text": "Go."}, image)]
    assert arrange(given, DEEPSEEK) == [user(image, text("<image>\nGo."))]


def test_user_messages_in_a_row_are_one_turn_and_other_roles_stay():
    system = {"role": "system", "content": "Be exact."}
    begun = {"role": "assistant", "content": "# Title"}
    given = [system, {"role": "user", "content": "Free OCR."}, user(A), begun]
    assert arrange(given, DEEPSEEK) == [system, user(A, text("<image>\nFree OCR.")), begun]


def test_text_alone_and_unknown_parts_are_left_for_the_engine():
    plain = [{"role": "user", "content": "a"}, user(text("b")), {"role": "assistant"}]
    assert arrange(plain, DEEPSEEK) == plain
    odd = [{"type": "audio_url"}, {"type": "text", "text": 5}, 7]
    assert arrange([user(*odd, A)], TEMPLATED) == [user(A, text("Convert."), *odd)]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([user(A, B), {"role": "assistant", "content": "x"}, user(A, B)], "at most 3 images"),
        ([user(A, text("<image><image>"))], "2 <image> placeholders but 1 images"),
        ([{"role": "user", "content": "<image>\nFree OCR."}], "but 0 images"),
        ([{"role": "system", "content": "<image>"}, user(A)], "but 0 images"),
    ],
)
def test_refusals(messages, complaint):
    with pytest.raises(ApiError, match=complaint) as caught:
        arrange(messages, DEEPSEEK)
    assert (caught.value.status, caught.value.param) == (400, "messages")
