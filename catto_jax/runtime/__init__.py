"""Settings, files, errors, progress and the processes of a run."""

import warnings

# Without ipywidgets a notebook gets its bars as text, which is no fault. tqdm warns of it when it
# is first imported, often by transformers or datasets.
warnings.filterwarnings("ignore", "IProgress not found")
