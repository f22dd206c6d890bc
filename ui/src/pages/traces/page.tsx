import type { Page } from "../../kit";
import { TraceList } from "./TraceList";
import { TraceView } from "./trace/TraceView";
import "./traces.css";

export const page: Page = {
  path: "/traces",
  title: "Traces",
  icon: "M3 6h11M7 12h9M12 18h9",
  order: 200,
  scoped: ([traceId]) => !traceId,
  View: ({ segments: [traceId] }) => (traceId ? <TraceView traceId={traceId} /> : <TraceList />),
};
