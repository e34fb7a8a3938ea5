# The image for jobset.sh and xpk.sh. Build it in the project's root:
#   docker build --platform=linux/amd64 -f launch/Dockerfile -t IMAGE .
FROM python:3.12-slim

# XPK lays the current code over /app at each launch, so the install is editable.
WORKDIR /app
COPY constraints.txt pyproject.toml README.md setup.cfg setup.py ./
COPY catto_jax catto_jax
RUN pip install --no-cache-dir -c constraints.txt -e '.[gcs]' 'jax[tpu]'
COPY configs configs
COPY launch launch
