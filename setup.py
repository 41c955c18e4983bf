from pathlib import Path

from setuptools import find_packages, setup

# These live at the top of the checkout and are installed inside the package.
MAPPED = {f"meshformer.{name}": name for name in ("examples", "hparams", "problems")}
# What the tests and the benchmarks compare against. Neither is needed at run time.
JUDGES = ["torch==2.13.0", "transformers", "peft"]
# The tests compare the values of frozen_dtype=nf4 with its own.
QUANTIZER = "bitsandbytes>=0.51"
# The tests read the chat templates that it ships.
TEMPLATES = "trl>=1.21,<1.22"
STUBS = ["types-psutil", "types-PyYAML"]
TOOLS = ["hypothesis", "mypy", "pytest", "pytest-timeout", "pytest-xdist", "ruff", *STUBS]
JAX = ">=0.8.2"
HARNESS = "lm-eval>=0.4.9"
S3 = "s3fs>=2024.12"
GCS = "gcsfs>=2024.12"
WANDB = "wandb>=0.32"
# MLflow's client alone, with the two packages that its default store, an SQLite file, needs.
MLFLOW = ["mlflow-skinny>=3.19", "sqlalchemy>=2", "alembic>=1.13"]
S3_SERVER = ["moto[s3]>=5", "flask", "flask-cors"]

setup(
    name="meshformer",
    version="0.1.0",
    description="Transformers on a mesh of devices, with the same numbers on any mesh",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=sorted({*find_packages(include=["meshformer", "meshformer.*"]), *MAPPED}),
    package_dir=MAPPED,
    package_data={
        "meshformer": ["py.typed"],
        "meshformer.backends.xla.cpu": ["*.c", "*.h"],
        "meshformer.planning": ["page.html.jinja"],
    },
    install_requires=[
        "tensorflow>=2.18",
        "mesh-tensorflow==0.1.21",
        f"jax{JAX}",
        "numpy>=2,<2.6",  # TensorFlow 2.22 cannot be imported beside 2.6.
        "click>=8.2",
        "filelock>=3.30",
        "filetype>=1.2",
        "fsspec>=2024.6",
        "huggingface_hub>=0.30",
        "jinja2>=3.1.6",  # Earlier sandboxes can be left.
        "jiwer>=3.1",
        "loky>=3.5",
        "ml_dtypes>=0.2",
        "nvidia-ml-py>=12",
        "platformdirs>=4",
        "pooch>=1.8",
        "psutil>=5.9",
        "pyarrow>=20",
        "pydantic>=2.7",
        "python-hostlist>=2",
        "PyYAML>=6",
        "rich>=13.7",
        "sacrebleu>=2.4",
        "safetensors>=0.5",
        "tensorboard>=2.18",
        "tokenizers>=0.21,<1",
        "universal-pathlib>=0.3.11,<0.4",  # Paths in buckets subclass its own.
    ],
    extras_require={
        # Earlier versions of cuBLAS can corrupt data on Blackwell, and of cuDNN give NaNs.
        "gpu": [f"jax[cuda13]{JAX}", "nvidia-cublas>=13.2", "nvidia-cudnn-cu13>=9.18"],
        # For drivers before 580.
        "gpu-cuda12": [f"jax[cuda12]{JAX}", "nvidia-cudnn-cu12>=9.18"],
        "tpu": [f"jax[tpu]{JAX}"],
        "s3": [S3],
        "gcs": [GCS],
        "lm-eval": [HARNESS],
        "wandb": [WANDB],
        "mlflow": MLFLOW,
        "dev": [
            *TOOLS,
            *JUDGES,
            QUANTIZER,
            TEMPLATES,
            HARNESS,
            S3,
            GCS,
            *S3_SERVER,
            WANDB,
            *MLFLOW,
        ],
        "bench": JUDGES,
        "t2t": ["tensor2tensor==1.15.7"],
    },
    entry_points={
        "console_scripts": [
            "meshformer=meshformer.cli.main:main",
            "meshformer-trainer=meshformer.cli.main:trainer",
            "meshformer-datagen=meshformer.cli.main:datagen",
            "meshformer-decoder=meshformer.cli.main:decoder",
        ]
    },
)
