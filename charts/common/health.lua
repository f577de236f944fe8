-- Argo CD's health of any of Drover's kinds. It gives the verdicts of drover_core::health.
local status = obj.status or {}
local conditions = status.conditions or {}

local function stale(observed)
  local generation = obj.metadata.generation
  if observed ~= nil and generation ~= nil and observed < generation then
    return { status = "Progressing", message = "generation " .. generation .. " has not been observed yet" }
  end
end

local function verdict(health, condition)
  local message = condition.message or (condition.type .. " is " .. condition.status)
  return stale(condition.observedGeneration) or { status = health, message = message }
end

local function first_true(healths)
  for _, condition in ipairs(conditions) do
    if condition.status == "True" and healths[condition.type] ~= nil then
      return verdict(healths[condition.type], condition)
    end
  end
end

local function readiness()
  for _, condition in ipairs(conditions) do
    if condition.type == "Ready" then
      local is_healthy = condition.status == "True" or condition.reason == "Completed"
      return verdict(is_healthy and "Healthy" or "Progressing", condition)
    end
  end
end

-- Radix's own CRD drops a RadixBatch's conditions.
local function by_jobs()
  if obj.kind ~= "RadixBatch" or status.jobStatuses == nil or conditions[1] ~= nil then
    return nil
  end
  local unsuccessful = 0
  for _, job in ipairs(status.jobStatuses) do
    if job.phase ~= "Succeeded" then
      unsuccessful = unsuccessful + 1
    end
  end
  local message = unsuccessful .. " of " .. #status.jobStatuses .. " jobs have not succeeded"
  if (status.condition or {}).type ~= "Completed" then
    return { status = "Progressing", message = message }
  elseif unsuccessful > 0 then
    return { status = "Degraded", message = message }
  end
end

return stale(status.observedGeneration)
  or by_jobs()
  or first_true({ Reconciling = "Progressing", Stalled = "Degraded" })
  or first_true({ Paused = "Suspended", Suspended = "Suspended" })
  or readiness()
  or { status = "Healthy", message = "" }
