"""Each vendor's form of an error."""

ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
    529: "overloaded_error",
}
GOOGLE_STATUSES = {
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


class Refused(Exception):
    def __init__(self, message, param=None, code=None, status=400, details=(), headers=()):
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status
        self.details = details
        self.headers = headers

    def body(self, dialect, vendor):
        if dialect == "anthropic":
            kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": self.message}, "request_id": "req_011Strict"}
        if dialect == "gemini" or vendor == "gemini":
            status = GOOGLE_STATUSES.get(self.status, "INVALID_ARGUMENT")
            details = {"details": list(self.details)} if self.details else {}
            body = {"error": {"code": self.status, "message": self.message, "status": status, **details}}
            return body if dialect == "gemini" else [body]
        if dialect in ("bedrock", "ollama"):
            return {"message" if dialect == "bedrock" else "error": self.message}
        if vendor == "terse":  # A relay that passes on none of its model's words.
            return {"error": {"message": "请求参数有误，请检查后重试。", "code": "20015"}}
        kind = "server_error" if self.status >= 500 else "requests" if self.status == 429 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        if vendor == "xai":
            return {"code": "Client specified an invalid argument", "error": self.message}
        if vendor in ("vllm", "sglang"):
            return {"error": error | {"type": "BadRequestError", "code": self.status}}
        if vendor == "mistral":
            return {"object": "error", **error}
        return error if vendor == "cerebras" else {"error": error}


def refuse_if(condition, message, param=None, code=None, status=400):
    if condition:
        raise Refused(message, param, code, status)
