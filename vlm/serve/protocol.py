"""The body of a request for a chat completion. Each parameter is used, known to change nothing, or refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from vlm.serve import limits
from vlm.serve.errors import ApiError, unsupported

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a million wrong items would make a million errors


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    ignored: ClassVar[tuple[str, ...]] = ()  # keys that never change an answer
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # keys that are not implemented, and values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        asked = {key: value for key, value in given.items() if value is not None and key not in cls.ignored}
        return {key: value for key, value in asked.items() if value not in cls.neutral.get(key, ())}


class ImageUrl(_Object):
    neutral = {"detail": ("auto", "high", "original")}

    url: str


class Part(_Object):
    ignored = ("prompt_cache_breakpoint",)

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_its_content(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"A part of this type has `{self.type}`, and nothing else")
        return self


class Message(_Object):
    ignored = ("annotations", "parsed")  # which clients send back with an answer

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] = []
    reasoning_content: str = ""
    tool_calls: Items[dict[str, Any]] = []
    tool_call_id: str = ""
    name: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, given: Any) -> Any:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        owners = {"reasoning_content": "assistant", "tool_calls": "assistant", "tool_call_id": "tool", "name": "tool"}
        for key, role in owners.items():
            if getattr(self, key) and self.role != role:
                raise ValueError(f"The model is shown `{key}` only in the role {role}. Leave it out")
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("A message needs `content`")
        return self


class JsonSchema(_Object):
    ignored = ("name", "description", "strict")  # it is always strict

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema and the key `json_schema` go together")
        return self


class StreamOptions(_Object):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class ChatRequest(_Object):
    ignored = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    neutral = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "top_k": (-1, 0),
        "logit_bias": ({},),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    model: str | None = None
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stop: Items[Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]] = Field(
        [], max_length=limits.STOPS
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Items[dict[str, Any]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    boxes: bool = False  # ours: each choice lists the boxes in its answer

    @field_validator("stop", mode="before")
    @classmethod
    def _bare_stop(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def json_schema(self) -> dict[str, Any] | None:
        if self.response_format.json_schema is not None:
            return self.response_format.json_schema.schema_
        return {"type": "object"} if self.response_format.type == "json_object" else None


def read_request(body: bytes) -> ChatRequest:
    _require_short(sum(map(body.count, b",[{")))  # which base64 never holds, and which parsing makes objects of
    try:
        chat = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        raise _first_fault(error) from None
    urls = [part.image_url.url for message in chat.messages for part in message.content if part.image_url]
    _require_short(len(body) - sum(map(len, urls)) - body.count(rb"\/"))  # as PHP writes a slash
    _require_implemented(chat)
    return chat


def _require_short(text_bytes: int) -> None:
    if text_bytes > limits.TEXT_BYTES:
        cause = f"Without its images, the request has more than {limits.TEXT_BYTES // limits.MIB} MiB"
        raise limits.too_large(cause, "Shorten it.")


def _require_implemented(chat: ChatRequest) -> None:
    if chat.top_logprobs and not chat.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
    if chat.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", "Set it to auto or none, or hold the answer to a response_format.")
    if chat.offered_tools and chat.json_schema is not None:
        raise ApiError(400, "A response_format would keep the model from calling tools. Send one.", param="tools")
    for index, tool in enumerate(chat.offered_tools):
        function = tool.get("function")
        if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
            shape = '{"type": "function", "function": {"name": ...}}'
            raise ApiError(400, f"tools[{index}] is no function. Write it as {shape}.", param=f"tools[{index}]")
        if function.get("strict"):
            raise unsupported(f"tools[{index}].function.strict", "Leave it out, and check the arguments yourself.")


def _first_fault(error: ValidationError) -> ApiError:
    fault = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"]).removeprefix(".")
    if fault["type"] == "extra_forbidden":
        return unsupported(param)
    return ApiError(400, f"{param or 'The body'}: {fault['msg'].removeprefix('Value error, ')}.", param=param or None)
