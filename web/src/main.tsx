import { render } from "preact";
import { useCallback, useEffect, useState } from "preact/hooks";
import { ApiError, hasKey, loadModels, type Model, messageOf } from "./api";
import { App } from "./app";
import { KeyForm, Unreachable } from "./gate";

/** Nothing about the models, nor any conversation, shows until the server has let us in. */
function Page() {
  const [found, setFound] = useState<Model[] | Error>();
  const connect = useCallback(() => {
    loadModels().then(setFound, (error: unknown) =>
      setFound(error instanceof Error ? error : new Error(messageOf(error))),
    );
  }, []);
  useEffect(connect, [connect]);
  // Adapters come and go while a server runs. A failure is left for the next request to report.
  useEffect(() => {
    const refresh = () =>
      loadModels().then(
        (models) => setFound((earlier) => (Array.isArray(earlier) ? models : earlier)),
        () => {},
      );
    addEventListener("focus", refresh);
    return () => removeEventListener("focus", refresh);
  }, []);

  if (found === undefined) return null;
  if (found instanceof ApiError && found.status === 401) return <KeyForm refused={hasKey()} onKey={connect} />;
  if (found instanceof Error) return <Unreachable message={found.message} onRetry={connect} />;
  return <App models={found} onReconnect={connect} />;
}

render(<Page />, document.body);
