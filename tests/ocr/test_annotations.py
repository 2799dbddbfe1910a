"""Annotations through Mistral's SDK. The chat model beside the OCR model is scripted."""

import json

import pytest
from mistralai.client import Mistral
from mistralai.client.errors import SDKError
from mistralai.extra import response_format_from_pydantic_model
from pydantic import BaseModel, Field

from galley.server.core.errors import invalid, too_long
from galley.server.ocr.annotations import ChatModel
from tests.ocr.requests import RICH, TABLE, uri
from tests.ocr.script import KEY, document, region


class Invoice(BaseModel):
    total: int = Field(description="With tax")


FORMAT = response_format_from_pydantic_model(Invoice)
DOCUMENT, FIGURES = "document_annotation_format", "bbox_annotation_format"


class Chat:
    """Answers with the number of images that it was sent."""

    def __init__(self):
        self.bodies = {}
        self.faults = {}

    async def __call__(self, body, request_id):
        subject = request_id.partition("-annotation-")[2]
        self.bodies[subject] = body
        if isinstance(finish := self.faults.get(subject, "stop"), Exception):
            raise finish
        images = sum(part["type"] == "image_url" for part in body["messages"][0]["content"])
        message = {"content": json.dumps({"total": images})}
        return {"choices": [{"finish_reason": finish, "message": message}]}

    def text(self, subject):
        parts = self.bodies[subject]["messages"][0]["content"]
        return "\n".join(part.get("text", "") for part in parts)


@pytest.fixture
def serve(frontend, monkeypatch):
    def serve(*max_images):
        chat = Chat()
        models = [ChatModel(f"sees-{count}", chat, count) for count in max_images]
        monkeypatch.setattr(frontend.front.state.ocr, "others", lambda: models)
        return chat

    return serve


@pytest.fixture
def read(frontend, script):
    with Mistral(api_key=KEY, server_url=frontend.url) as client:
        yield lambda pages, **options: client.ocr.process(
            model=None, document={"document_url": uri(document(pages))}, **options
        )


def test_the_document_is_annotated_from_all_that_was_read(serve, read, script):
    chat, script.answers = serve(0), {0: RICH}
    moved = {"table_format": "html", "extract_header": True, "extract_footer": True}
    reply = read(2, **{DOCUMENT: FORMAT}, document_annotation_prompt="In euros.", **moved)

    assert Invoice.model_validate_json(reply.document_annotation).total == 0
    held = chat.bodies["document"]["response_format"]["json_schema"]["schema"]
    assert held == FORMAT["json_schema"]["schema"]
    for words in ("Draft", TABLE, "\n7\n", "Page 1", "In euros.", "With tax"):
        assert words in chat.text("document")


@pytest.mark.parametrize(("max_images", "shown"), [(1, 1), (99, 8)])
def test_a_model_that_sees_is_shown_the_first_figures(serve, read, script, max_images, shown):
    serve(max_images)
    script.answers = dict.fromkeys(range(5), RICH)
    reply = read(5, **{DOCUMENT: FORMAT})

    assert json.loads(reply.document_annotation) == {"total": shown}
    assert not any(i.image_base64 or i.image_annotation for p in reply.pages for i in p.images)


@pytest.mark.parametrize("include", [False, True])
def test_each_figure_goes_to_a_model_that_sees(serve, read, script, include):
    chat, script.answers = serve(0, 1), {0: RICH, 2: region("image")}
    reply = read(3, **{FIGURES: FORMAT}, include_image_base64=include)

    images = [image for page in reply.pages for image in page.images]
    assert [image.image_annotation for image in images] == ['{"total": 1}'] * 3
    assert not reply.document_annotation
    for image in images:
        body = chat.bodies[image.id]
        crop = body["messages"][0]["content"][0]["image_url"]["url"]
        assert (body["model"], image.image_base64) == ("sees-1", crop if include else None)


def test_a_form_carries_the_schema_as_text(serve, frontend, script):
    serve(0)

    def upload(text):
        return frontend.http.post("/v1/ocr", files={"file": document(1)}, data={DOCUMENT: text})

    assert upload(json.dumps(FORMAT)).json()["document_annotation"] == '{"total": 0}'
    assert upload("{").json()["error"]["param"] == DOCUMENT


@pytest.mark.parametrize(
    ("served", "options", "words"),
    [
        ((), {DOCUMENT: FORMAT}, "needs a chat model, .* galley serve OCR_MODEL"),
        ((0,), {FIGURES: FORMAT}, "needs a chat model that sees images"),
        ((0,), {DOCUMENT: {"type": "json_object"}}, "must be .*json_schema"),
        ((0,), {DOCUMENT: FORMAT}, "sees-0 refused the annotation: No such type"),
    ],
)
def test_a_refusal_comes_before_any_page_is_read(serve, read, script, served, options, words):
    serve(*served).faults["schema"] = invalid("No such type.", param="response_format")
    with pytest.raises(SDKError, match=f"400.*{words}"):
        read(1, **options)
    assert script.asked == []


@pytest.mark.parametrize(
    ("fault", "words"),
    [("length", "unfinished_annotation"), (too_long(9, 8, "messages", ""), "can choose fewer")],
)
def test_half_an_annotation_is_never_returned(serve, read, fault, words):
    serve(0).faults["document"] = fault
    with pytest.raises(SDKError, match=words):
        read(1, **{DOCUMENT: FORMAT})


def test_an_ocr_model_whose_recipe_says_so_annotates_by_itself(frontend, read, script, monkeypatch):
    service = frontend.front.state.ocr
    monkeypatch.setattr(service, "recipe", service.recipe.model_copy(update={"annotates": True}))
    script.answers = {0: RICH, None: '{"total": 12}'}
    reply = read(1, **{DOCUMENT: FORMAT, FIGURES: FORMAT})

    assert reply.document_annotation == reply.pages[0].images[1].image_annotation == '{"total": 12}'
    assert json.loads(frontend.params.structured_outputs.json) == FORMAT["json_schema"]["schema"]
    assert "# Report" in frontend.prompt
