"""Each API's response format for a text or a tool call. A list is an event stream; a dict is one body."""

import json
import uuid

from tests.support.fake_model.steps import TOKENS_IN, TOKENS_OUT, ToolCall


def _generate_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex}"


def build_anthropic_response(step, request, streamed):
    if isinstance(step, ToolCall):
        block = {"type": "tool_use", "id": _generate_id("toolu"), "name": step.tool, "input": step.arguments}
        empty, stop_reason = {"input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
    else:
        block, empty, stop_reason = {"type": "text", "text": step}, {"text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": step}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
    message = {
        "id": _generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "usage": usage,
    }
    if not streamed:
        return message | {"content": [block], "stop_reason": stop_reason}
    return [
        {"type": "message_start", "message": message | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def build_responses_api_response(step, request, streamed):
    if isinstance(step, ToolCall):
        item = {
            "type": "function_call",
            "call_id": _generate_id("call"),
            "name": step.tool,
            "arguments": json.dumps(step.arguments),
        }
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step}]}
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT, "total_tokens": TOKENS_IN + TOKENS_OUT}
    response = {"id": _generate_id("resp")}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "output_index": 0, "item": item | {"id": _generate_id("item")}},
        {"type": "response.completed", "response": response | {"usage": usage}},
    ]


def build_chat_completion(step, request, streamed):
    if isinstance(step, ToolCall):
        function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"index": 0, "id": _generate_id("call"), "type": "function", "function": function}
        message, finish_reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    else:
        message, finish_reason = {"role": "assistant", "content": step}, "stop"
    usage = {
        "prompt_tokens": TOKENS_IN,
        "completion_tokens": TOKENS_OUT,
        "total_tokens": TOKENS_IN + TOKENS_OUT,
    }
    common_fields = {"id": _generate_id("chatcmpl"), "created": 1, "model": request["model"]}
    if not streamed:
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return common_fields | {"object": "chat.completion", "choices": [choice], "usage": usage}
    common_fields["object"] = "chat.completion.chunk"
    return [
        common_fields | {"choices": [{"index": 0, "delta": message}]},
        common_fields | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
        common_fields | {"choices": [], "usage": usage},
        "[DONE]",
    ]


def build_gemini_response(step, request, streamed):
    part = (
        {"functionCall": {"name": step.tool, "args": step.arguments}}
        if isinstance(step, ToolCall)
        else {"text": step}
    )
    usage = {
        "promptTokenCount": TOKENS_IN,
        "candidatesTokenCount": TOKENS_OUT,
        "totalTokenCount": TOKENS_IN + TOKENS_OUT,
    }
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    body = {"candidates": [candidate], "usageMetadata": usage}
    return [body] if streamed else body


BUILDERS_BY_PATH_SUFFIX = {
    "/messages": build_anthropic_response,
    "/responses": build_responses_api_response,
    "/chat/completions": build_chat_completion,
    ":generateContent": build_gemini_response,
    ":streamGenerateContent": build_gemini_response,
}
