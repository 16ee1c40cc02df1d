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
  inserts_only: boolean;
  schema_changed: string | null;
  views: { formats: string[] } | null;
  size: { rows: number; rows_are_exact: boolean; files: number; bytes: number; levels: number[] } | null;
}

export interface Pipeline {
  source: string;
  group: string | null;
  checkpoint: number;
  position: string | null;
  lag_ms: number | null;
  held_log_bytes: number | null;
  changes: number;
  warnings: string[];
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
  report: { copies: Record<string, { rows: number; estimated_rows: number }> };
  logged_warnings: { time: number; text: string }[];
  pipeline: Pipeline | null;
}
