"""What the compiled code sees: one word for each number and for each array's address."""

#: Those that learning changes come first, since they are copied back after each call.
CHANGING = "samples credit steps size average_steps skipped is_crowded has_numbers".split()
INTEGERS = [
    *CHANGING,
    *"""
    width used own taken given tokens slot_tokens granted most_tokens hidden rows lanes classes
    capacity can_grow quarantined key_width key_length key_hash pool vocabulary buckets
    wanted_buckets most_buckets window readers evens is_examined has_readings nearest noted entries
    is_amount has_prior watches follows_drift unit flops_per_sample updates update_flops row_flops
    watching_flops earns linear_values kept_scores generator bounded exponentials uniform done best
    """.split(),
]
FLOATS = """
    rate head_rate decay span smoothing balance freshness watching_share word_power
""".split()
_ARRAYS = {
    "float64": """
        row examined_row entry_values standardisation counts means squares first stored amounts
        target_counts target_means target_squares target_first scale_mean scale_spread scale_reach
        shares by_uses waits outputs chances tally banks system logits
        prior_counts prior_first prior_last prior_times offsets growth prior_biases
        prior_information prior_predictions factor usual_error detectors
        window_amounts distances closeness votes readings mixture_weights curvature length served
        lead biases information predictions noise fadings factors
    """,
    "float32": """
        uses embedding scratch vector gradient found_amounts
        largest token_squares token_weights gains gain_squares
        window_embeddings metric roots sums pulls query linear delayed
        losses distrust scores class_means embeddings
    """,
    "int64": """
        places entry_keys sorted_keys sorted_places column_samples target_samples zeros lengths
        arrivals spent price slots candidates trusted trusted_sizes
        marks token_keys heads found_samples found_rows links
        newest_slots newest_seen purse errors observed scored class_counts logged splits
        suspected suspected_label suspected_guess permille review_at
        window_keys window_size window_used lag behind seen returns
    """,
    "int32": """
        labels class_sizes token_counts log_labels log_guesses patience window_labels order
    """,
    "uint32": "arrived log_arrivals",
    "uint8": "doubted healed target_healed keys key token_fields muted has_come hits",
}
ARRAYS = {name: dtype for dtype, names in _ARRAYS.items() for name in names.split()}
#: Each holds the addresses of ten tensors, in the order of the network's parameters.
TENSOR_LISTS = "weights averages moments variances counters".split()
PLACES = {name: place for place, name in enumerate((*INTEGERS, *FLOATS, *ARRAYS, *TENSOR_LISTS))}
#: Ctrl-C is heard between calls, so one takes no more rows than this.
CHUNK_ROWS = 1024
#: `by_uses` has a sample's weight for fewer uses than this.
TABLED_USES = 256
#: A class's votes are added up in this many sums, so that no addition waits for the last one.
BANKS = 8

#: What a call does. SPEND does the work that is due, and so does RESOLVED, once the host has looked
#: into a change of rule. RECOUNT works out what follows from a state that the host has changed.
ANSWER, LEARN, SPEND, RESOLVED, RECOUNT = range(5)
#: How it ends. With GENERAL, the next sample changes the state's structure or is not valid, and
#: nothing of it was taken. With RESOLVE, a change of rule must be looked into before an update.
DONE, GENERAL, RESOLVE, NOT_FINITE = range(4)
