"""The rules that a run is made under, by version.

A fix that changes a prompt, a text or an end token applies to new runs only. A run folder records its version in the
manifest, and is resumed, verified and exported under that version's rules for good.

To make such a fix:

1. Add a field to `Rules`, whose default is the fixed behaviour, and raise the default of `version`.
2. Give every earlier version the old value in `RULES_BY_VERSION`.
3. Teach `pipeline.data.store.fixed_faults` to tell whether the fault touches a stored run.
4. `output.reuse` matches completions by their prompt. If the fix changes what one prompt gives, teach
   `pipeline.job.reuse` to leave those out.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    version: int = 2
    refuse_other_encodings: bool = True  # False: a CSV or text file in Windows-1251, say, is read as Windows-1252
    whole_chats: bool = True  # False: `pipeline.data.messages_v1` reads a chat, and the columns beside it are dropped
    nan_is_null: bool = True  # False: a NaN is the text "NaN"
    refuse_long_prompts_early: bool = True  # False: a huge prompt is encoded whole, and is stored beside its error

    # The checkpoint
    refuse_adapters: bool = True  # False: a PEFT adapter beside the weights is ignored
    use_stored_head: bool = True  # False: under `tie_word_embeddings`, also an `lm_head` that differs is ignored
    stop_at_tokenizer_end: bool = True  # False: only the end tokens of the two config files count

    # The output
    exact_byte_fallback: bool = True  # False: a leading space can be lost, and a cut character spoils those before it
    grammars_spell_added_tokens: bool = True  # False: a constraint that holds `<think>`, say, fails
    grammar_work_limits: bool = False  # True: a grammar fails at llguidance's limits, and with its message
    min_tokens_yields_to_grammar: bool = True  # False: a complete answer below `min_tokens` is an error
    rewrite_schemas: bool = True  # False: a JSON schema goes to llguidance as it is


CURRENT_RULES = Rules()
RULES_BY_VERSION = {
    1: Rules(
        version=1,
        refuse_other_encodings=False,
        whole_chats=False,
        nan_is_null=False,
        refuse_long_prompts_early=False,
        refuse_adapters=False,
        use_stored_head=False,
        stop_at_tokenizer_end=False,
        exact_byte_fallback=False,
        grammars_spell_added_tokens=False,
        grammar_work_limits=True,
        min_tokens_yields_to_grammar=False,
        rewrite_schemas=False,
    ),
    CURRENT_RULES.version: CURRENT_RULES,
}
