"""Writes the stores of Ollama, LM Studio and the Hub's cache, as those tools lay them out."""

import hashlib
import json
import os
import sys


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def ollama_pull(store, place, **layers):
    """`place` is HOST/NAMESPACE/MODEL/TAG, or for Ollama's library MODEL/TAG. Returns the blobs by their kind."""
    blobs, listed = {}, []
    for kind, content in layers.items():
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = write(store / "blobs" / f"sha256-{digest}", data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": 1})
    place = place if place.count("/") == 3 else f"registry.ollama.ai/library/{place}"
    write(store / "manifests" / place, {"schemaVersion": 2, "config": {}, "layers": listed or None})
    return blobs


def lm_studio_index(home, concrete, virtual):
    """Both map a model's name to its path in the models folder."""
    models = [{"defaultIdentifier": name, "indexedModelIdentifier": path} for name, path in concrete.items()]
    for name, path in virtual.items():
        link = {"concreteModelIndexedModelIdentifier": path}
        models.append({"defaultIdentifier": name, "indexedModelIdentifier": name, "virtual": link})
    write(home / ".internal/model-index-cache.json", {"models": models})


def hub_cache_file(cache, repository, commit, path, data, *, linked=True):
    """Without a link, as on Windows."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    write(folder / "refs/main", commit.encode())
    place = write(folder / "snapshots" / commit / path, data)
    if linked and sys.platform != "win32":
        blob = write(folder / "blobs" / hashlib.sha256(data).hexdigest(), data)
        place.unlink()
        place.symlink_to(os.path.relpath(blob, place.parent))
    return place


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
