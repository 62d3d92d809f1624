"""Turns a failure to load a model from the Hugging Face hub into advice."""

from huggingface_hub import errors


def hub_advice(name: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError) or status == 403:
            return (
                f"Access to {name} was refused. If it is gated, accept its licence at "
                f"https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"{name} is neither a folder nor a model on the Hugging Face hub. Check the "
                "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        cause = cause.__cause__
    return f"Could not load {name}: {' '.join(str(error).split())[:300]}"
