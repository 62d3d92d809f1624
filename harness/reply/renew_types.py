"""Renews each API's snapshot of reply types from the SDKs that are installed."""

from llmconform.harness.reply import chat, messages, responses

SNAPSHOTS = [chat.SNAPSHOT, responses.SNAPSHOT, messages.SNAPSHOT]

if __name__ == "__main__":
    for snapshot in SNAPSHOTS:
        snapshot.file.write_text(snapshot.current_text(), encoding="utf-8")
