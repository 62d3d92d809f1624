"""Builds a puppet: a tiny Llama that says what its prompt dictates, or reads that prompt back.

An engine loads it like any model, with a real family's chat template and parsers. So we know what
the parser was given, and what the template rendered.

The model copies the token that stands a fixed number of places back, called the lag. A **cue** in a
user's message chooses the lag, and one of two ways to copy:

- **Say.** The cue holds a script, and then filler that puts the script's first token exactly one
  lag before the reply. A marker such as `</think>` travels as its **stand-in**, which is plain text
  to the template and comes out as the marker.
- **Read.** The model repeats its prompt. Each token other than a plain word comes out as its
  **code**, such as `@57@`, so that no parser acts on it.

The template's text between the cue and the reply is the **tail**. It is measured by reading it,
since a server need not render it as we do. Without a cue, the model says its greeting and stops.
"""
