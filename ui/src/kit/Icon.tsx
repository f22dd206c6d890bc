export const ICONS = {
  arrow: "M5 12h14M13 6l6 6-6 6",
  check: "M5 12.5l4.5 4.5L19 7.5",
  chevron: "M9 5l7 7-7 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  critical: "M8.5 3h7L21 8.5v7L15.5 21h-7L3 15.5v-7zM9.5 9.5l5 5M14.5 9.5l-5 5",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  info: "M12 3a9 9 0 100 18 9 9 0 000-18M12 11v5M12 8v.01",
  lock: "M6 11h12v9H6zM8.5 11V8a3.5 3.5 0 017 0v3",
  moon: "M20 14.5A8.5 8.5 0 019.5 4 8.5 8.5 0 1020 14.5",
  refresh: "M20 12a8 8 0 11-2.5-5.8L20 8.5M20 4v4.5h-4.5",
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17v.01",
};

export function Icon({ path }: { path: string }) {
  return (
    <svg class="icon" viewBox="0 0 24 24" aria-hidden="true">
      <path d={path} />
    </svg>
  );
}
