import type { Model } from "./api";

interface PickerProps {
  models: Model[];
  chosen: Model;
  forChat: boolean;
  onChoose: (id: string) => void;
}

export function ModelPicker({ models, chosen, forChat, onChoose }: PickerProps) {
  if (models.length === 1) return <h1 class="model">{chosen.id}</h1>;
  const adaptersOf = (id: string) => models.filter(({ base }) => base === id);
  const option = ({ id, plan }: Model) => (
    <option key={id} value={id} disabled={forChat && !plan.chats}>
      {id}
    </option>
  );
  return (
    <>
      <select
        class="model"
        aria-label="Model"
        value={chosen.id}
        onChange={(event) => onChoose(event.currentTarget.value)}
      >
        {models
          .filter(({ base }) => !base)
          .flatMap((model) => [
            option(model),
            adaptersOf(model.id).length > 0 && (
              <optgroup key={`adapters of ${model.id}`} label={`Adapters of ${model.id}`}>
                {adaptersOf(model.id).map(option)}
              </optgroup>
            ),
          ])}
      </select>
      {chosen.base && <span class="base">adapter of {chosen.base}</span>}
    </>
  );
}
