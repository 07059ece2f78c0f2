"""The parts of a LiteLLM config."""


def deployment(name, model, **params):
    return {"model_name": name, "litellm_params": {"model": model, **params}}


def models(*deployments, **sections):
    return {"model_list": list(deployments), **sections}


def local(name, port, **params):
    return deployment(name, "hosted_vllm/q", api_base=f"http://127.0.0.1:{port}/v1", **params)
