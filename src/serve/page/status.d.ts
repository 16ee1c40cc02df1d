// The members of `status.json` that the page reads.

export interface Sample {
  time: number;
  changes_per_second: number;
  copied_per_second: number;
  lag_ms: number | null;
}

export interface Table {
  name: string;
  state: string;
  error: string | null;
  help: string | null;
  reason: string | null;
  waiting_for: string | null;
  blocked_by: string | null;
  lag_ms: number | null;
  last_changed: string | null;
  inserts_only: boolean;
  schema_changed: string | null;
  views: { formats: string[] } | null;
  size: {
    rows: number;
    rows_are_exact: boolean;
    unmerged_deletes: number;
    files: number;
    bytes: number;
    levels: number[];
  } | null;
}

export interface Copy {
  name: string;
  rows: number;
  estimated_rows: number | null;
  stage: "queued" | "paused" | "reading" | "finishing";
  waiting_for: string | null;
}

export interface Catalog {
  name: string;
  lag_ms: number;
  registered_tables: number;
  tables_behind: number;
  error: string | null;
}

export interface Pipeline {
  group: string | null;
  checkpoint: number;
  position: string | null;
  lag_ms: number | null;
  held_log_bytes: number | null;
  changes: number;
  warnings: string[];
  catalogs: Catalog[];
  tables: Table[];
}

export interface Status {
  name: string;
  source: string;
  sink: string;
  version: string;
  now: number;
  activity: string;
  trouble: string | null;
  checked: number | null;
  samples: Sample[];
  copies: Copy[];
  finished_copies: number;
  rows_of_finished_copies: number;
  logged_warnings: { time: number; text: string }[];
  pipeline: Pipeline | null;
}
