"""MicroVMs: their images, and what workers and jobs say of them."""

from keyrun.db.schema import MIGRATIONS
from keyrun.db.upgrade import run_script

revision = "6"
down_revision = "5"


def upgrade() -> None:
    run_script(MIGRATIONS[6])
    run_script(
        """
        CREATE TABLE vm_images (
            number INTEGER PRIMARY KEY,
            digest TEXT NOT NULL UNIQUE,
            platform TEXT NOT NULL,
            envelope TEXT NOT NULL,
            state TEXT NOT NULL,
            why TEXT NOT NULL,
            changed_at REAL NOT NULL,
            tasks BIGINT NOT NULL,
            failures BIGINT NOT NULL
        );

        ALTER TABLE jobs ADD COLUMN kvm INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE jobs ADD COLUMN gpu TEXT NOT NULL DEFAULT '';
        ALTER TABLE jobs ADD COLUMN names_hosts INTEGER NOT NULL DEFAULT 1;
        ALTER TABLE leases ADD COLUMN isolation TEXT NOT NULL DEFAULT 'namespaces';
        ALTER TABLE workers ADD COLUMN isolation TEXT NOT NULL DEFAULT 'namespaces';
        ALTER TABLE workers ADD COLUMN gpu TEXT NOT NULL DEFAULT '';
        ALTER TABLE workers ADD COLUMN passes_gpus INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE workers ADD COLUMN is_canary INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE workers ADD COLUMN vm TEXT
        """
    )
